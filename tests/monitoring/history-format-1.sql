-- A dump of the history.db that 0.1.0 writes.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE events (
        position INTEGER PRIMARY KEY, id INTEGER UNIQUE, subject TEXT, entry TEXT
    );
INSERT INTO "events" VALUES(1,1798897585610388,'ns/db/app','{"id":1798897585610388,"time":100.0,"last":105.0,"count":2,"kind":"refused","reason":"NotEnoughCPUs","subject":"ns/db/app","cpus":"","message":"3 are free","why":[]}');
INSERT INTO "events" VALUES(2,1798897585610389,'ns/db/app','{"id":1798897585610389,"time":110.0,"last":110.0,"count":1,"kind":"allocated","reason":"Created","subject":"ns/db/app","cpus":"2-3","message":"","why":["It fits one core."]}');
COMMIT;
