"""What a snapshot holds, and how close it is to its original."""
