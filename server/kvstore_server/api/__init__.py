"""The contract's calls, checked and handed to the Store. All lanes share them."""
