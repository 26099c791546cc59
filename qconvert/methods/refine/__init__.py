"""`--method refine`: balances channels, then rounds each matrix so that its errors cancel."""
