# What the link needs of an agent. With the plugin, AIController2D or AIController3D has this.
extends Node

var reward = 0.0
var done = false
var needs_reset = false
var onnx_model = null  # The plugin sets it while a model plays. This game cannot load one.


func get_obs_space():
	return {"obs": {"size": [call("get_obs")["obs"].size()], "space": "box"}}


func get_reward():
	return reward


func zero_reward():
	reward = 0.0


func get_done():
	return done


func set_done_false():
	done = false
