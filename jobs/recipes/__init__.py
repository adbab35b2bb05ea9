"""The papers' experiments as configs, and what makes a downloaded data set ready for them."""
