"""The dashboard: a web server that reads experiments through `results`, and its pages."""
