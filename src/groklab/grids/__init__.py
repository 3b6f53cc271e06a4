"""From the settings that a user gives to configs that can be trained."""
