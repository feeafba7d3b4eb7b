"""Where trials run: on this machine, on Ray through a relay here, or over SSH."""
