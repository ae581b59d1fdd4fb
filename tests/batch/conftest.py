from tests.scoring import ctr, score, score_text, small_chunks  # noqa: F401
