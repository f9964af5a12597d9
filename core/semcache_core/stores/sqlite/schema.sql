CREATE TABLE records (
    id INTEGER PRIMARY KEY AUTOINCREMENT, -- never reused, so a reader can ask what is new
    key TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    expires_at REAL NOT NULL,
    used_at REAL NOT NULL,
    partition TEXT,
    vector BLOB,
    body BLOB NOT NULL
);

CREATE INDEX by_partition ON records (partition) WHERE partition IS NOT NULL;

CREATE INDEX by_expiry ON records (expires_at);

CREATE INDEX by_use ON records (kind, used_at);

CREATE TABLE tags (
    tag TEXT NOT NULL,
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    PRIMARY KEY (tag, record)
) WITHOUT ROWID;

CREATE INDEX by_record ON tags (record);

CREATE TABLE removals (id INTEGER PRIMARY KEY AUTOINCREMENT, tags TEXT NOT NULL);

CREATE TABLE flags (flag TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE sizes (kind TEXT PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID;

INSERT INTO sizes VALUES ('entry', 0), ('note', 0);

CREATE TRIGGER grow AFTER INSERT ON records
BEGIN UPDATE sizes SET size = size + 1 WHERE kind = NEW.kind; END;

CREATE TRIGGER shrink AFTER DELETE ON records
BEGIN UPDATE sizes SET size = size - 1 WHERE kind = OLD.kind; END;

CREATE TABLE counts (name TEXT PRIMARY KEY, amount REAL NOT NULL) WITHOUT ROWID;

CREATE TABLE claims (key TEXT PRIMARY KEY, holder TEXT NOT NULL, ends REAL NOT NULL) WITHOUT ROWID;
