"""What each way of behaving earns: `scripted` with no model, `stored` from the episodes of a run or an eval."""
