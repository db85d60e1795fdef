"""Every public method of the workers of vLLM 0.28 and 0.33 to 0.35, by its effect on weights.

A method that is in no set counts as `OPAQUE`, and fails test_names.py.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each call is an update of the weights, or of the settings that they run with.
UPDATES = _names(
    """
    finish_weight_update load_model reload_weights reset_weights start_draft_weight_update
    start_weight_update update_config update_weights
    """
)
# These run the caller's code, or hand it the model. Whoever changes it that way resets the cache.
OPAQUE = _names("apply_model elastic_ep_execute get_draft_model get_model handle_ft_command")
# These leave the weights alone. `ModelWatcher` follows adapters and a sleep's level by itself.
HARMLESS = _names(
    """
    add_lora annotate_profile check_health checkpoint_prepare checkpoint_restore
    compile_or_warm_up_model compute_weight_checksums determine_available_memory
    disable_extensible_kv_cache discard execute_dummy_batch execute_model extend_kv_cache
    extensible_kv_cache_unsupported_reason get_cache_block_size_bytes get_compilation_match_table
    get_encoder_timing_stats get_kv_cache_layer_configs get_kv_cache_spec
    get_kv_connector_handshake_metadata get_model_inspection get_simple_cpu_offload_num_cpu_blocks
    get_supported_kv_cache_layouts get_supported_tasks has_incomplete_weight_update init_device
    init_weight_transfer_engine initialize_from_config list_loras next_kv_transfer_poll_time
    notify_kv_cache_ready pin_lora poll_kv_transfers probe_forward profile randomize_dummy_inputs
    release_late_interaction_query_cache remove_lora reset_encoder_cache reset_mm_cache
    sample_tokens save_sharded_state save_tensorized_model set_kv_cache_layout
    set_kv_cache_reclaimable set_mamba_block_size shutdown shutdown_weight_transfer_engine sleep
    supports_draft_weight_updates synchronize_device take_draft_token_ids update_max_model_len
    wake_up
    """
)
