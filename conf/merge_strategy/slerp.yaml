name: slerp # along the arc between the updates
