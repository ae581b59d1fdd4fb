from tests.batch.scoring import ctr, score, score_text, small_chunks  # noqa: F401
