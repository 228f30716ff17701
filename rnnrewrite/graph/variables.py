"""The ops that hold and change variables."""

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")

ASSIGNMENTS = {
    "Assign": None,
    "AssignAdd": "AddV2",
    "AssignSub": "Sub",
    "AssignVariableOp": None,
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
}
"""The ops that write a variable, each with the op that combines the old value and the given one."""
