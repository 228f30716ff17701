"""One module per fault. `registry` orders them and `driver` runs them."""
