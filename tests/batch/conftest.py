from tests.scoring import ctr, score, score_text, small_pieces  # noqa: F401
