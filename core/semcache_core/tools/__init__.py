"""Tools that no request needs: calibration, replay, review, reports and the command."""
