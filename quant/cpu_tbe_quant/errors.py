"""The errors of conversion."""

from cpu_tbe.errors import Error


class CheckpointError(Error):
    """A checkpoint that is unreadable, cut short, or not what its config says."""

    code = "bad_checkpoint"


class BudgetError(Error):
    """A size that no choice of formats reaches."""

    code = "budget_too_small"


class VerificationError(Error):
    """A converted model whose scores are not the expected ones."""

    code = "verification_failed"
