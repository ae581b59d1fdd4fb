from tests.batch.scoring import ctr, imported, score, score_text, small_chunks  # noqa: F401
