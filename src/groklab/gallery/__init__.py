"""The gallery's plug-ins, a file for each study. They use the public API alone.

Locks record their names and behaviour, and the source of each measure. To change one, add another.
"""
