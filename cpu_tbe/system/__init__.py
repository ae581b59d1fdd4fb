"""What any part needs of the machine: arrays, memory, control groups, threads and locks."""
