"""Tables: from a file as people save it to a tuned model. Nothing here imports torch."""
