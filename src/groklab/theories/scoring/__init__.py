"""How well a theory predicts, and how well any could."""
