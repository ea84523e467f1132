"""The built-in models. Each file has a function `build` and a literal dict `RECIPE` of flags."""
