"""The manual, the examples, the installation and the layout of the package."""
