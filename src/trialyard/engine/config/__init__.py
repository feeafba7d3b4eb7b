"""Reading and checking experiment configs."""
