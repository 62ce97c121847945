-- What sqlite-vec 0.1.9 and layout 1 of a collection store, for a SQLite without the extension.
BEGIN;
CREATE TABLE "things_info" (key text primary key, value any);
INSERT INTO things_info VALUES ('CREATE_VERSION', 'v0.1.9');
INSERT INTO things_info VALUES ('CREATE_VERSION_MAJOR', 0);
INSERT INTO things_info VALUES ('CREATE_VERSION_MINOR', 1);
INSERT INTO things_info VALUES ('CREATE_VERSION_PATCH', 9);
CREATE TABLE "things_chunks"(chunk_id INTEGER PRIMARY KEY AUTOINCREMENT,size INTEGER NOT NULL,sequence_id integer,partition00,validity BLOB NOT NULL, rowids BLOB NOT NULL);
INSERT INTO things_chunks VALUES (1, 8, NULL, 1, x'03', CAST(x'010000000000000002' || zeroblob(55) AS BLOB));
INSERT INTO things_chunks VALUES (2, 8, NULL, 2, x'01', CAST(x'03' || zeroblob(63) AS BLOB));
CREATE TABLE "things_rowids"(rowid INTEGER PRIMARY KEY AUTOINCREMENT,id TEXT UNIQUE NOT NULL,chunk_id INTEGER,chunk_offset INTEGER);
INSERT INTO things_rowids VALUES (1, 'a', 1, 0);
INSERT INTO things_rowids VALUES (2, 'b', 1, 1);
INSERT INTO things_rowids VALUES (3, 'c', 2, 0);
CREATE TABLE "things_vector_chunks00"(rowid PRIMARY KEY,vectors BLOB NOT NULL);
INSERT INTO things_vector_chunks00 (_rowid_, rowid, vectors) VALUES (1, 1, CAST(x'0000803f00000000000000000000803f' || zeroblob(48) AS BLOB));
INSERT INTO things_vector_chunks00 (_rowid_, rowid, vectors) VALUES (2, 2, CAST(x'0000803f' || zeroblob(60) AS BLOB));
CREATE TABLE "things_vector_chunks01"(rowid PRIMARY KEY,vectors BLOB NOT NULL);
INSERT INTO things_vector_chunks01 (_rowid_, rowid, vectors) VALUES (1, 1, x'09000009000000000000000000000000');
INSERT INTO things_vector_chunks01 (_rowid_, rowid, vectors) VALUES (2, 2, x'00090000000000000000000000000000');
CREATE TABLE "things_vector_chunks02"(rowid PRIMARY KEY,vectors BLOB NOT NULL);
INSERT INTO things_vector_chunks02 (_rowid_, rowid, vectors) VALUES (1, 1, x'F00F000000000000');
INSERT INTO things_vector_chunks02 (_rowid_, rowid, vectors) VALUES (2, 2, x'0F00000000000000');
CREATE TABLE "things_metadatachunks00"(rowid PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO things_metadatachunks00 (_rowid_, rowid, data) VALUES (1, 1, CAST(x'e407000000000000e507' || zeroblob(54) AS BLOB));
INSERT INTO things_metadatachunks00 (_rowid_, rowid, data) VALUES (2, 2, CAST(x'e607' || zeroblob(62) AS BLOB));
CREATE TABLE "things_metadatachunks01"(rowid PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO things_metadatachunks01 (_rowid_, rowid, data) VALUES (1, 1, CAST(x'1d00000061207469746c6520746f6f200500000073686f7274' || zeroblob(103) AS BLOB));
INSERT INTO things_metadatachunks01 (_rowid_, rowid, data) VALUES (2, 2, CAST(x'050000006f74686572' || zeroblob(119) AS BLOB));
CREATE TABLE "things_metadatatext01"(rowid PRIMARY KEY, data TEXT);
INSERT INTO things_metadatatext01 (_rowid_, rowid, data) VALUES (1, 1, 'a title too long to be inline');
CREATE TABLE "things_auxiliary"( rowid integer PRIMARY KEY , value00);
INSERT INTO things_auxiliary VALUES (1, 'x');
INSERT INTO things_auxiliary VALUES (2, NULL);
INSERT INTO things_auxiliary VALUES (3, 'z');
CREATE TABLE wasmllm_collections (
    name TEXT PRIMARY KEY, layout INTEGER NOT NULL, model TEXT NOT NULL, probe BLOB NOT NULL
);
INSERT INTO wasmllm_collections VALUES ('notes', 1, 'vowels', x'0000803F0000A0400000803F00000040');
CREATE TABLE collection_notes_entries (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, metadata TEXT NOT NULL,
        text TEXT NOT NULL
    );
INSERT INTO collection_notes_entries VALUES (1, 'a', '{"year":2020}', 'A banana');
INSERT INTO collection_notes_entries VALUES (2, 'b', '{"tags":["x","y"],"year":2021}', 'Green bees');
CREATE TABLE collection_notes_fields (
        key TEXT NOT NULL, value NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (key, value, number)
    ) WITHOUT ROWID;
INSERT INTO collection_notes_fields VALUES ('year', 2020, 1);
INSERT INTO collection_notes_fields VALUES ('tags', 'x', 2);
INSERT INTO collection_notes_fields VALUES ('tags', 'y', 2);
INSERT INTO collection_notes_fields VALUES ('year', 2021, 2);
CREATE TABLE 'collection_notes_words_data'(id INTEGER PRIMARY KEY, block BLOB);
INSERT INTO collection_notes_words_data VALUES (1, x'0204');
INSERT INTO collection_notes_words_data VALUES (10, x'000000000101010001010101');
INSERT INTO collection_notes_words_data VALUES (137438953473, x'00000026023061010202010662616E616E61010203020265650202030105677265656E02020204060B07');
CREATE TABLE 'collection_notes_words_idx'(segid, term, pgno, PRIMARY KEY(segid, term)) WITHOUT ROWID;
INSERT INTO collection_notes_words_idx VALUES (1, x'', 2);
CREATE TABLE 'collection_notes_words_docsize'(id INTEGER PRIMARY KEY, sz BLOB);
INSERT INTO collection_notes_words_docsize VALUES (1, x'02');
INSERT INTO collection_notes_words_docsize VALUES (2, x'02');
CREATE TABLE 'collection_notes_words_config'(k PRIMARY KEY, v) WITHOUT ROWID;
INSERT INTO collection_notes_words_config VALUES ('version', 4);
CREATE TABLE "collection_notes_vectors_info" (key text primary key, value any);
INSERT INTO collection_notes_vectors_info VALUES ('CREATE_VERSION', 'v0.1.9');
INSERT INTO collection_notes_vectors_info VALUES ('CREATE_VERSION_MAJOR', 0);
INSERT INTO collection_notes_vectors_info VALUES ('CREATE_VERSION_MINOR', 1);
INSERT INTO collection_notes_vectors_info VALUES ('CREATE_VERSION_PATCH', 9);
CREATE TABLE "collection_notes_vectors_chunks"(chunk_id INTEGER PRIMARY KEY AUTOINCREMENT,size INTEGER NOT NULL,validity BLOB NOT NULL,rowids BLOB NOT NULL);
INSERT INTO collection_notes_vectors_chunks VALUES (1, 128, x'03000000000000000000000000000000', CAST(x'010000000000000002' || zeroblob(1015) AS BLOB));
CREATE TABLE "collection_notes_vectors_rowids"(rowid INTEGER PRIMARY KEY AUTOINCREMENT,id,chunk_id INTEGER,chunk_offset INTEGER);
INSERT INTO collection_notes_vectors_rowids VALUES (1, NULL, 1, 0);
INSERT INTO collection_notes_vectors_rowids VALUES (2, NULL, 1, 1);
CREATE TABLE "collection_notes_vectors_vector_chunks00"(rowid PRIMARY KEY,vectors BLOB NOT NULL);
INSERT INTO collection_notes_vectors_vector_chunks00 (_rowid_, rowid, vectors) VALUES (1, 1, CAST(x'000040400000000000000000000000000000000000008040' || zeroblob(2024) AS BLOB));
CREATE INDEX collection_notes_fields_number ON collection_notes_fields (number);
CREATE TRIGGER collection_notes_added AFTER INSERT ON collection_notes_entries BEGIN
        INSERT INTO collection_notes_words (rowid, text) VALUES (new.number, new.text);
        INSERT INTO collection_notes_fields SELECT DISTINCT field.key, item.atom, new.number
    FROM json_each(new.metadata) AS field,
        json_each(iif(field.type = 'array', field.value, json_array(field.atom))) AS item
    WHERE item.atom IS NOT NULL;
    END;
CREATE TRIGGER collection_notes_changed AFTER UPDATE OF metadata ON collection_notes_entries BEGIN
        DELETE FROM collection_notes_fields WHERE number = old.number;
        INSERT INTO collection_notes_fields SELECT DISTINCT field.key, item.atom, new.number
    FROM json_each(new.metadata) AS field,
        json_each(iif(field.type = 'array', field.value, json_array(field.atom))) AS item
    WHERE item.atom IS NOT NULL;
    END;
CREATE TRIGGER collection_notes_removed AFTER DELETE ON collection_notes_entries BEGIN
        INSERT INTO collection_notes_words (collection_notes_words, rowid, text) VALUES ('delete', old.number, old.text);
        DELETE FROM collection_notes_fields WHERE number = old.number;
        DELETE FROM collection_notes_vectors WHERE rowid = old.number;
    END;
PRAGMA writable_schema = ON;
INSERT INTO sqlite_master VALUES ('table', 'things', 'things', 0, 'CREATE VIRTUAL TABLE things USING vec0(id text primary key, floats float[2], bytes int8[2], bits bit[8], shelf integer partition key, year integer, title text, +note text, chunk_size=8)');
INSERT INTO sqlite_master VALUES ('table', 'collection_notes_words', 'collection_notes_words', 0, 'CREATE VIRTUAL TABLE collection_notes_words USING fts5(
        text, content=collection_notes_entries, content_rowid=number,
        tokenize=''porter unicode61 remove_diacritics 2''
    )');
INSERT INTO sqlite_master VALUES ('table', 'collection_notes_vectors', 'collection_notes_vectors', 0, 'CREATE VIRTUAL TABLE collection_notes_vectors USING vec0(
        vector float[4] distance_metric=cosine, chunk_size=128
    )');
COMMIT;
