-- A migration runs this too, for the parts that its file lacks.
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY AUTOINCREMENT, -- never reused, so a reader can ask what is new
    key TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    expires_at REAL NOT NULL,
    used_at REAL NOT NULL,
    partition TEXT,
    vector BLOB,
    body BLOB NOT NULL,
    pinned INTEGER NOT NULL DEFAULT 0
);

CREATE INDEX IF NOT EXISTS by_partition ON records (partition) WHERE partition IS NOT NULL;

CREATE INDEX IF NOT EXISTS by_expiry ON records (expires_at);

CREATE INDEX by_use ON records (kind, pinned, used_at);

CREATE TABLE IF NOT EXISTS tags (
    tag TEXT NOT NULL,
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    PRIMARY KEY (tag, record)
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS by_record ON tags (record);

CREATE TABLE removal_log (id INTEGER PRIMARY KEY AUTOINCREMENT, tags TEXT NOT NULL);

CREATE TABLE IF NOT EXISTS flags (flag TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE sizes (
    kind TEXT,
    pinned INTEGER,
    size INTEGER NOT NULL,
    PRIMARY KEY (kind, pinned)
) WITHOUT ROWID;

INSERT INTO sizes SELECT kind, pinned, count(*) FROM records GROUP BY kind, pinned;

CREATE TRIGGER grow AFTER INSERT ON records BEGIN
    INSERT INTO sizes VALUES (NEW.kind, NEW.pinned, 1)
    ON CONFLICT (kind, pinned) DO UPDATE SET size = size + 1;
END;

CREATE TRIGGER shrink AFTER DELETE ON records BEGIN
    UPDATE sizes SET size = size - 1 WHERE kind = OLD.kind AND pinned = OLD.pinned;
END;

CREATE TABLE counts (
    period TEXT,
    name TEXT,
    amount REAL NOT NULL,
    expires_at REAL,
    PRIMARY KEY (period, name)
) WITHOUT ROWID;

CREATE INDEX counts_by_expiry ON counts (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS claims (
    key TEXT PRIMARY KEY,
    holder TEXT NOT NULL,
    ends REAL NOT NULL
) WITHOUT ROWID;
