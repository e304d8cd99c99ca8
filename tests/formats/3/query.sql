-- Any other comment may stand here.
-- database: sqlite:///ward.db
-- password-file: password
SELECT 9007199254740993 AS mrn, 61.5 AS age, 'A' AS arm, NULL AS died
