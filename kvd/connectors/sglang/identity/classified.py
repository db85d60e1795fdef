"""What each setting and request field of SGLang does to KV. One that is missing counts as shaping.

Settings that only choose a kernel or a parallel layout are harmless: they change only rounding.
"""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Settings that kvd refuses, or whose effect it reads from the running model.
READ = _words("""
    attention_backend attn_cp_size context_length dcp_size decode_attention_backend
    disable_radix_cache disaggregation_mode dllm_algorithm download_dir dtype elastic_ep_backend
    enable_decoder_swa_bounded_replay enable_dsa_cache_layer_split enable_encoder_swa_bounded_replay
    enable_flexkv enable_hierarchical_cache enable_hisparse enable_kv_cache_sharding
    enable_linear_replayssm enable_linear_replayssm_spec enable_lmcache enable_page_major_kv_layout
    enable_pd_role_switch enable_prefill_cp enable_prefill_weight_versions
    enable_return_indexer_topk enable_return_routed_experts enable_unified_cache_external_linker
    enable_unified_memory is_embedding json_model_override_args kv_cache_dtype kv_canary load_format
    lora_paths model_impl model_path prefill_attention_backend prefill_only_disable_kv_cache
    quantization revision speculative_algorithm trust_remote_code
""")
# These join the model's name, where they are set.
SHAPING = _words("""
    checkpoint_engine_wait_weights_before_ready custom_weight_loader debug_tensor_dump_input_file
    decrypted_config_file deepep_dispatcher_output_dtype enable_deepseek_v4_fp4_indexer
    enable_dsa_fp4_indexer enable_fp4_indexer enable_int8_mamba_checkpoint
    enable_mamba_cache_stochastic_rounding enable_mis enable_quant_communications
    enable_w4a4_mxfp4_megamoe encoder_only engram_config flashinfer_mxfp4_moe_precision
    forward_hooks indexer_kv_cache_dtype inkling2_loop_num_passes inkling2_loop_share_cache
    kt_max_deferred_experts_per_token kt_weight_path language_model_only model_config_parser
    modelopt_checkpoint_restore_path modelopt_quant prefill_kv_cache_dequant_dtype qsa_indexer_dtype
    quantization_param_path quantize_and_serve rl_quant_profile training_free_loop uno_lora_path
    weight_cache_mode uocr_doc_page_window uocr_doc_split uocr_max_page_tokens
""")
# Those of them that do so by the contents of a file.
SHAPING_FILES = _words("""
    decrypted_config_file modelopt_checkpoint_restore_path quantization_param_path
""")
# These join the keys of a request with an adapter.
ADAPTER = _words("""
    experts_shared_outer_loras lora_strict_loading lora_target_modules lora_use_virtual_experts
""")
# With these, an image's embedding may come from elsewhere, or under a caller's name for it. Text
# is unharmed, and media bypass kvd.
FOREIGN_MEDIA = _words("""
    enable_mm_global_cache encoder_urls language_only trust_mm_content_hashes
""")
# These leave the KV alone.
HARMLESS = _words("""
    _max_running_requests_explicitly_set _moe_runner_backend_explicitly_set
    _radix_eviction_policy_explicitly_set _speculative_draft_quantization_explicitly_set
    _speculative_moe_runner_backend_explicitly_set _swa_full_tokens_ratio_explicitly_set
    abort_on_priority_when_disabled admin_api_key allow_auto_truncate allow_local_media_files
    allow_private_media_hosts allowed_local_media_paths allowed_media_domains api_key
    asr_max_buffer_seconds asr_max_concurrent_sessions attn_dp_size aux_hidden_state_capture
    base_gpu_id batch_notify_size bf16_gemm_backend boundary_reduction bucket_e2e_request_latency
    bucket_inter_token_latency bucket_time_to_first_token c128_page_size chat_template
    checkpoint_prepare_on_startup chunked_prefill_size completion_template
    constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
    constrained_json_whitespace_pattern cp_kv_layout cp_strategy cpu_offload_gb crash_dump_folder
    cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_bs_decode cuda_graph_bs_prefill
    cuda_graph_config cuda_graph_max_bs_decode cuda_graph_max_bs_prefill
    cuda_graph_max_seq_len_prefill cuda_graph_persistence cuda_graph_persistence_config
    cuda_graph_prefill_max_context custom_sigquit_handler dcp_comm_backend dcp_replicate_q_proj
    debug_cuda_graph debug_tensor_dump_layers debug_tensor_dump_output_folder decode_log_interval
    decode_state_free_radix_default decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints
    decoupled_spec_rank decoupled_spec_role decrypted_draft_config_file deepep_config deepep_mode
    deepep_v2_mode default_chat_template_kwargs default_priority_value delete_ckpt_after_loading
    dense_dwdp_size detokenizer_worker_num device device_lora_eviction_policy
    disable_aiter_allreduce_fusion_in_decode disable_aiter_allreduce_fusion_in_prefill
    disable_attn_tp_gather disable_chunked_prefix_cache disable_cuda_graph
    disable_cuda_graph_padding disable_custom_all_reduce disable_decode_cuda_graph
    disable_flashinfer_autotune disable_flashinfer_cutlass_moe_fp4_allgather
    disable_hybrid_swa_memory disable_mamba_decode_tracking disable_multimodal
    disable_normalize_embedding disable_overlap_schedule disable_prefill_cuda_graph
    disable_priority_preemption disable_shared_experts_fusion disable_tokenizer_batch_decode
    disaggregation_bootstrap_port disaggregation_decode_allocation_policy
    disaggregation_decode_enable_offload_kvcache disaggregation_decode_enable_radix_cache
    disaggregation_decode_extra_slots disaggregation_decode_first_token_stream
    disaggregation_decode_host_receive_threshold disaggregation_decode_polling_interval
    disaggregation_decode_radix_cache_prompt_only disaggregation_decode_retraction_backup
    disaggregation_enable_kv_checksum disaggregation_ib_device disaggregation_max_top_logprobs_num
    disaggregation_transfer_backend dist_init_addr dist_timeout dllm_algorithm_config dllm_fdfo
    dp_size dsa_decode_backend dsa_paged_mqa_logits_backend dsa_prefill_backend dsa_topk_backend
    dsa_triton_union dsv4_attn_backend dsv4_prefill_backend dwdp_size
    dynamic_batch_tokenizer_batch_size dynamic_batch_tokenizer_batch_timeout elastic_ep_initial_size
    elastic_ep_retiree_lifecycle elastic_ep_reuse_cuda_graph elastic_ep_scale_timeout
    enable_adaptive_dispatch_to_encoder enable_aiter_allreduce_fusion enable_amd_monokernel
    enable_attn_tp_input_scattered enable_broadcast_mm_inputs_process enable_cache_report
    enable_cp_decode_attn_tp enable_cp_tp_group_sharing enable_cudagraph_gc
    enable_custom_logit_processor enable_dense_mlp_attn_tp enable_deterministic_inference
    enable_dp_attention_local_control_broadcast enable_dp_lm_head enable_draft_weights_cpu_backup
    enable_dsa_fused_indexer enable_dynamic_batch_tokenizer enable_dynamic_chunking
    enable_elastic_expert_backup enable_eplb enable_flashindexer
    enable_flashmla_prefill_token_packing enable_forward_pass_metrics enable_fp32_lm_head
    enable_fused_moe_sum_all_reduce enable_fused_qk_norm_rope enable_hi_engram enable_http2
    enable_http_worker_reuseport enable_layernorm_sp enable_layerwise_nvtx_marker
    enable_lean_attention enable_linker_mla_dedup enable_lora enable_lora_overlap_loading
    enable_megamoe_for_layernorm_sp enable_memory_saver enable_metrics
    enable_metrics_for_all_schedulers enable_mfu_metrics enable_mixed_chunk enable_mm_global_cache
    enable_mscclpp enable_multi_layer_eagle enable_multimodal enable_nccl_nvls
    enable_nvidia_megakernel enable_p2p_check enable_paged_experts
    enable_precise_embedding_interpolation enable_prefill_delayer enable_prefix_mm_cache
    enable_priority_scheduling enable_profile_cuda_graph enable_request_time_stats_logging
    enable_response_store enable_return_aux_hidden_states enable_return_hidden_states
    enable_scattered_sconv enable_session_radix_cache enable_shared_experts_attn_tp
    enable_single_batch_overlap enable_ssl_refresh enable_streaming_session enable_strict_thinking
    enable_symm_mem enable_tf32_matmul enable_token_space_processor enable_tokenizer_batch_encode
    enable_torch_compile enable_torch_compile_debug_mode enable_torch_symm_mem
    enable_tp_lm_head_all_to_all enable_trace enable_two_batch_overlap enable_uniboost_gamma_ada
    enable_waterfill enable_watermark enable_weights_cpu_backup encoder_bootstrap_port
    encoder_register_urls encoder_transfer_backend encoder_urls
    enforce_disable_flashinfer_allreduce_fusion enforce_shared_experts_fusion
    engine_info_bootstrap_port ep_dispatch_algorithm ep_join_mode ep_join_rank_offset
    ep_num_redundant_experts ep_size eplb_algorithm eplb_min_rebalancing_utilization_threshold
    eplb_rebalance_layers_per_chunk eplb_rebalance_num_iterations expert_balancedness_report_mode
    expert_distribution_recorder_buffer_size expert_distribution_recorder_mode
    export_metrics_to_file export_metrics_to_file_dir extra_metric_labels fastapi_root_path
    file_storage_path flashinfer_a2a_dispatch_type flashinfer_allreduce_fusion_backend
    flashinfer_autotune_skip_ops flashinfer_mla_disable_ragged flexkv_config_file
    forward_pass_metrics_ipc_name forward_pass_metrics_worker_id fp4_gemm_runner_backend
    fp8_gemm_runner_backend fuseep_mode gated_launch_port gc_freeze_on_idle_secs gc_threshold
    gc_warning_threshold_secs generation_tokens_buckets gpu_id_step grammar_backend grpc_mode
    grpc_port grpc_response_timeout_secs grpc_worker_threads hf_chat_template_name hi_engram_config
    hicache_host_memory_fraction hicache_host_memory_mode hicache_io_backend hicache_mem_layout
    hicache_ratio hicache_size hicache_storage_backend hicache_storage_backend_extra_config
    hicache_storage_head_partition hicache_storage_key_scheme hicache_storage_layer_partition
    hicache_storage_prefetch_policy hicache_storage_prefetch_retry_max_attempts
    hicache_storage_prefetch_retry_poll_interval hicache_write_policy hisparse_config host
    http2_initial_connection_window_size http2_max_concurrent_streams hybrid_cache_checkpoints_level
    image_processor_backend incremental_streaming_output init_expert_location
    inkling2_tool_call_author_name_mode int8_mamba_ckpt_size kt_cpuinfer kt_method
    kt_num_gpu_experts kt_threadpool_count kv_canary_real_data kv_canary_sweep_interval
    kv_events_config language_only layernorm_sp_min_tokens limit_mm_data_per_request
    linear_attn_backend linear_attn_decode_backend linear_attn_prefill_backend
    linear_attn_verify_backend linear_replayssm_cache_len lm_head_vp_size lmcache_config_file
    load_balance_method load_publish_endpoint load_snapshot_publish_interval log_level
    log_level_http log_requests log_requests_format log_requests_level log_requests_target
    log_schedule_decisions lora_backend lora_drain_wait_threshold mamba_backend
    mamba_cache_philox_rounds mamba_full_memory_ratio mamba_max_states_per_path
    mamba_radix_cache_strategy mamba_ssm_dtype mamba_track_interval max_device_loras max_ep_size
    max_host_loras max_lora_chunk_size max_lora_rank max_mamba_cache_size max_prefill_tokens
    max_queued_requests max_running_requests max_running_requests_cap max_total_tokens
    media_url_max_file_size_mb media_url_timeout mem_fraction_static min_free_slots_delay
    mlx_enable_sampling mm_attention_backend mm_enable_dp_encoder mm_feature_transport
    mm_global_cache_backend mm_io_worker_num mm_preprocess_cache_size_mb mm_process_config
    mm_processor_worker_num model_checksum model_loader_extra_config modelexpress_config
    modelopt_checkpoint_save_path modelopt_export_path moe_a2a_backend moe_ascend_ops_config
    moe_dense_tp_size moe_dp_size moe_runner_backend mooncake_ib_device msprobe_dump_config
    nccl_port nnodes node_rank num_continuous_decode_steps num_reserved_decode_tokens numa_node
    offload_group_size offload_mode offload_num_in_group offload_prefetch_step
    optimistic_prefill_attempts otlp_service_name otlp_traces_endpoint page_size
    paged_experts_enable_disk paged_experts_host_memory_gb paged_experts_num_resident
    ple_offload_backend ple_offload_dir ple_offload_embedding port pp_async_batch_depth
    pp_max_micro_batch_size pp_size pre_warm_nccl preferred_sampling_params prefill_decode_interval
    prefill_decode_interval_min_bs prefill_delayer_fill_ratio prefill_delayer_forward_passes_buckets
    prefill_delayer_kv_high_watermark prefill_delayer_max_delay_ms prefill_delayer_max_delay_passes
    prefill_delayer_mode prefill_delayer_queue_min_ratio prefill_delayer_stall_ticks
    prefill_delayer_token_usage_low_watermark prefill_delayer_ttft_ticks
    prefill_delayer_wait_seconds_buckets prefill_max_requests
    priority_scheduling_preemption_threshold prompt_tokens_buckets radix_cache_backend
    radix_eviction_policy radix_eviction_policy_config random_seed reasoning_parser
    remote_instance_weight_loader_backend remote_instance_weight_loader_seed_instance_ip
    remote_instance_weight_loader_seed_instance_service_port
    remote_instance_weight_loader_send_weights_group_ports
    remote_instance_weight_loader_start_seed_via_transfer_engine retraction_policy
    return_aux_hidden_state_layer_ids return_hidden_states_mode return_input_ids return_output_ids
    rl_on_policy_target sampling_backend sampling_defaults sampling_mask_max_tokens
    schedule_conservativeness schedule_low_priority_values_first schedule_policy
    scheduler_recv_interval served_model_name shared_experts_dwdp_size shared_experts_tp_size
    shortest_prefill_aging_factor sidecar sidecar_args skip_server_warmup skip_tokenizer_init
    sleep_on_idle soft_watchdog_timeout spec_trace_dir speculative_accept_threshold_acc
    speculative_accept_threshold_single speculative_adaptive speculative_adaptive_config
    speculative_attention_mode speculative_boundary_reduction speculative_dflash_block_size
    speculative_dflash_draft_kv_ring speculative_dfly_block_size
    speculative_domino_candidate_pool_size speculative_draft_attention_backend
    speculative_draft_kv_cache_dtype speculative_draft_load_format speculative_draft_model_path
    speculative_draft_model_quantization speculative_draft_model_revision
    speculative_draft_sink_size speculative_draft_window_size speculative_dsa_topk_backend
    speculative_dspark_align_verify_tokens_to_graph_tier speculative_dspark_block_size
    speculative_dspark_confidence_sts_path speculative_dspark_lm_head_dtype
    speculative_dspark_sps_table_path speculative_eagle_topk speculative_enable_w4a4_mxfp4_megamoe
    speculative_moe_a2a_backend speculative_moe_runner_backend speculative_ngram_capacity
    speculative_ngram_external_corpus_max_tokens speculative_ngram_external_corpus_path
    speculative_ngram_external_sam_budget speculative_ngram_match_type
    speculative_ngram_max_bfs_breadth speculative_ngram_max_trie_depth
    speculative_ngram_min_bfs_breadth speculative_num_draft_tokens speculative_num_steps
    speculative_token_map speculative_use_block_verification speculative_use_rejection_sampling
    ssl_ca_certs ssl_certfile ssl_keyfile ssl_keyfile_password startup_weight_load_mode stat_loggers
    stream_interval stream_response_default_include_usage strip_thinking_cache swa_full_tokens_ratio
    swa_prefix_tails tbo_token_distribution_threshold tokenizer_backend
    tokenizer_metrics_allowed_custom_labels tokenizer_metrics_custom_labels_header tokenizer_mode
    tokenizer_path tokenizer_worker_num tool_call_parser tool_server torch_compile_max_bs tp_size
    trace_modules triton_attention_num_kv_splits triton_attention_split_tile_size
    trust_mm_content_hashes trust_request_chat_template uniboost_gamma
    unified_cache_external_linker_backend unified_cache_external_linker_config use_ray
    uses_mamba_radix_cache uvicorn_access_log_exclude_prefixes warmups watchdog_timeout
    watermark_algorithm watermark_config watermark_context_history_size watermark_context_window
    watermark_default_enabled watermark_enforce_all watermark_key watermark_key_b watermark_keys
    watermark_max_probability watermark_mixing_probability watermark_ngram_len
    watermark_num_candidates watermark_skip_first_ngram_calls weight_cache_socket
    weight_cache_timeout weight_cache_transport weight_loader_disable_mmap
    weight_loader_drop_cache_after_load weight_loader_prefetch_checkpoints
    weight_loader_prefetch_num_threads weight_version
""")

# Any other variable of SGLang's joins the name, where it is set.
HARMLESS_VARIABLE = re.compile(
    r"_(ADDR|BUILD|CHECK|DIR|HEALTH|HOST|IMAGE_TAG|INTERVAL|IP|LOG|LOGGING|METRICS?|OTLP|PLUGINS|PORT"
    r"|PROFILER?|RUN_ID|SERVICE|TIMEOUT|TRACE|WARMUP|CPU_AFFINITY|OMP_THREADS_BIND|TEST_RETRACT"
    r"|DETERMINISTIC_INFERENCE|ENABLE_TORCH_COMPILE"
    r"|TREE_CORE_BACKEND|USE_CPU_ENGINE|USE_HND_KVCACHE)(_|$)"
)

# A request's fields that its keys cover.
REQUEST_KEYED = _words("""
    cache_salt extra_key lora_id origin_input_ids
""")
# A request that sets one of these bypasses kvd.
REQUEST_BYPASSING = _words("""
    bidir_prefix_len decision_layout dllm_config input_embeds multi_item_delimiter_indices
    positional_embed_overrides session token_indices_to_pool token_type_ids
""")
# These leave the KV alone.
REQUEST_HARMLESS = _words("""
    bootstrap_host bootstrap_port bootstrap_room custom_logit_processor dimensions disagg_mode
    disagg_prefill_dp_rank encoding_format eos_token_ids filler_seed http_worker_ipc kv_hints
    metrics_collector origin_input_ids_unpadded origin_input_text priority require_reasoning
    return_flat_raw_top_logprobs return_hidden_states return_indexer_topk return_logprob
    return_pooled_hidden_states return_routed_experts return_sampling_mask rid routed_dp_rank
    routed_experts_start_len routing_key sampling_logprobs_mode sampling_params session_id stream
    time_stats token_ids_logprob top_logprobs_num vocab_size
""")
