"""The functions and classes that `import groklab` offers. Each mirrors a command."""
