"""Raw datasets: checking, splitting, converting and making them."""
