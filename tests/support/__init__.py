"""What the tests share: programs, oracles and emulators."""
