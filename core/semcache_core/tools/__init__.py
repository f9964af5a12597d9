"""Tools that no request needs: calibration, replay, review, warming and the command."""
