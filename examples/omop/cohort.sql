-- database: postgresql://reader@warehouse.example.org/omop
-- password-file: /run/secrets/omop
--
-- One row for each adult with type 2 diabetes, from the first diagnosis to death or the end of 2024.
WITH diabetes AS (
    SELECT person_id, MIN(condition_start_date) AS diagnosed
    FROM condition_occurrence
    WHERE condition_concept_id = 201826  -- Type 2 diabetes mellitus
    GROUP BY person_id
),
deaths AS (
    SELECT person_id, MIN(death_date) AS died_on
    FROM death
    WHERE death_date <= '2024-12-31'
    GROUP BY person_id
),
cohort AS (
    SELECT
        person.person_id,
        CAST(SUBSTR(CAST(diagnosed AS TEXT), 1, 4) AS INTEGER) - year_of_birth AS age,
        CASE gender_concept_id WHEN 8532 THEN 'female' WHEN 8507 THEN 'male' END AS sex,
        EXISTS (
            SELECT 1
            FROM condition_occurrence AS earlier
            WHERE earlier.person_id = person.person_id
              AND earlier.condition_concept_id = 320128  -- Essential hypertension
              AND earlier.condition_start_date <= diagnosed
        ) AS hypertension,
        diagnosed,
        COALESCE(died_on, '2024-12-31') AS followed_to,
        died_on IS NOT NULL AS died
    FROM person
    JOIN diabetes ON diabetes.person_id = person.person_id
    LEFT JOIN deaths ON deaths.person_id = person.person_id
)
SELECT *
FROM cohort
WHERE age >= 18 AND diagnosed <= followed_to
ORDER BY person_id
