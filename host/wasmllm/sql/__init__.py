"""SQLite within limits, and the processes in which a guest's own SQL runs.

Every such process starts from these modules, so they import nothing heavy.
"""
