"""Where rows live: memory, snapshot files, and the lock that guards them."""
