"""The offline half: read, check, plan, pack, write. Needs no GPU."""
