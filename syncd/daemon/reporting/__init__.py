"""How a daemon tells the world whether the work is safe."""
