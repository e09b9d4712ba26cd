"""Happens-before: which accesses are ordered by the program's synchronisation, whatever the schedule."""
