"""robench's own attacks and defenses. They register, and use robench, as any other package would."""
