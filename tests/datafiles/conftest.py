from tests.scoring import bags, ctr, model_of, score, score_text, small_pieces  # noqa: F401
