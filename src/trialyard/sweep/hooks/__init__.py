"""Code that runs within the user's program, and passes what it logs to the sweep.

A sweep puts this folder on PYTHONPATH, so that every Python of a trial loads `sitecustomize`. That
may be any Python from 3.8 up, with nothing of ours installed. So these modules import only the
standard library, and others of ours by relative names.
"""
