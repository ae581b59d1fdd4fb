"""Reading a head's layers from a checkpoint, and noticing what that would leave out."""
