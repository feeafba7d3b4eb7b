"""Reads a learning curve from what a program prints or logs.

`text` splits the output and parses its tokens, `printed` finds the named numbers of a line,
`series` groups them by their kind of line and chooses one, and `curve` turns that into reports.
`logged` reads the records of trackers and files.
"""
