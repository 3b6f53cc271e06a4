"""A study's runs: training or entering them, and checking that they are unchanged."""
