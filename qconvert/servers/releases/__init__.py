"""What each release of either server takes, by the tables that are generated from its source."""
