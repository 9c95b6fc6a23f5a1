package stepdowntest

// StallLimit lets a test shorten the real time after which Run gives up.
var StallLimit = &stallLimit
