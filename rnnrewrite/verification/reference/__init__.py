"""What a source means, worked out without any rule, lifter or lowering."""
