"""What the primitive operators mean: their checks, their output's form and their reference."""
