"""What each release's loaders take, drop or die on, for every server."""
