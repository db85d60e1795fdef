"""Every setting of vLLM 0.28 and 0.33 to 0.35, by what it does to KV.

- `shapes`: it changes KV, and joins the name where it is not at its default.
- `covered`: it changes KV, and reaches the name or the keys in the way that its comment gives.
- `harmless`: it changes at most the rounding, as a choice of kernels does. A configuration that
  is nested in such a field has its own entry.

A setting that is in no list counts as shaping KV, and fails test_names.py.
"""

from typing import NamedTuple


class Lists(NamedTuple):
    """Names, with spaces between them."""

    shapes: str = ""
    covered: str = ""
    harmless: str = ""

    def verdict(self, name: str) -> str | None:
        """The list that has the name, if any."""
        return next((key for key, names in self._asdict().items() if name in names.split()), None)


CONFIGURATIONS = {
    "VllmConfig": Lists(
        # The name has the draft model, `additional_config` and what `quant_config` is made from.
        # The keys have the adapters' settings, the lookahead and new weights. Diffusion is refused.
        covered="""
            additional_config diffusion_config lora_config num_hash_lookahead_tokens quant_config
            weight_transfer_config
        """,
        harmless="""
            attention_config aux_output_config cache_config compilation_config device_config
            ec_events_config ec_manager_config ec_transfer_config engram_config instance_id
            kernel_config kv_events_config kv_transfer_config load_config logging_config
            mamba_config model_config observability_config offload_config optimization_level
            parallel_config performance_mode profiler_config reasoning_config scheduler_config
            shutdown_timeout speculative_config structured_outputs_config watchdog_config
            watermark_config
        """,
    ),
    "ModelConfig": Lists(
        shapes="config_format model_class_overrides",
        # The name has these, or the files that they lead to.
        covered="""
            code_revision disable_sliding_window dtype hf_config hf_config_path hf_overrides
            hf_text_config max_model_len model model_impl model_weights quantization
            quantization_config revision trust_remote_code word_embeddings_untied_by_checkpoint
        """,
        harmless="""
            allow_deprecated_quantization allowed_local_media_path allowed_media_domains
            checkpoint_prepare_on_startup convert disable_cascade_attn enable_cumem_allocator
            enable_nccl_comm_suspend enable_prompt_embeds enable_return_routed_experts
            enable_sleep_mode enable_trace_replay enforce_eager generation_config hf_token
            io_processor_plugin is_submodel_config logits_processors logprobs_mode masked_token_ids
            max_logprobs multimodal_config override_generation_config pooler_config
            renderer_num_workers return_sampling_mask runner seed served_model_name
            skip_tokenizer_init sleep_mode_backend sleep_mode_offload_cudagraph
            sleep_preserve_parameter_names spec_target_max_model_len tokenizer tokenizer_mode
            tokenizer_revision use_fp64_gumbel
        """,
    ),
    "CacheConfig": Lists(
        shapes="kv_cache_dtype_skip_layers swa_bounded_replay",
        # The name has the KV's dtype. The ranks describe their windows and the make-up of their
        # states.
        covered="""
            cache_dtype is_attention_free mamba_cache_dtype mamba_ssm_cache_dtype
            replayssm_buffer_len sliding_window use_kda_recoverssm use_replayssm
        """,
        harmless="""
            _block_size_resolved _extensible_kv_cache_resolved block_size cache_hit_alignment_tokens
            effective_attention_block_size enable_extensible_kv_cache
            enable_mamba_shared_prefix_checkpoint enable_prefix_caching gpu_memory_utilization
            hash_block_size kv_cache_layout kv_cache_max_concurrency kv_cache_memory_bytes
            kv_cache_size_tokens kv_offloading_backend kv_offloading_size kv_sharing_fast_prefill
            mamba_block_size mamba_cache_mode mamba_page_size_padded num_cpu_blocks num_gpu_blocks
            num_gpu_blocks_override prefix_cache_retention_interval prefix_caching_hash_algo
            prefix_match_unit simple_cpu_offload_num_blocks skip_page_size_padded
            user_specified_block_size user_specified_mamba_block_size
        """,
    ),
    "LoadConfig": Lists(
        # These decide which files are hashed, or that the weights are unknown.
        covered="download_dir ignore_patterns load_format model_loader_extra_config",
        harmless="""
            device pt_load_map_location safetensors_load_strategy safetensors_prefetch_block_size
            safetensors_prefetch_num_threads shuffle_safetensors_files use_tqdm_on_load
        """,
    ),
    "LoRAConfig": Lists(
        shapes="""
            enable_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
            enable_tower_connector_lora target_modules
        """,
        # An adapter's keys have the dtype. A modality's default adapter is on its requests.
        covered="default_mm_loras lora_dtype",
        harmless="""
            fully_sharded_loras max_cpu_loras max_expert_lora_rank max_lora_cls_labels max_lora_rank
            max_loras specialize_active_lora split_k_reduction
        """,
    ),
    "BaseDummyOptions": Lists(harmless="count"),
    "MultiModalConfig": Lists(
        shapes="media_io_kwargs mm_encoder_attn_dtype video_pruning_method",
        # The name has these, and the contents of the file of scales.
        covered="mm_encoder_fp8_scale_path mm_processor_kwargs video_pruning_rate",
        harmless="""
            allow_missing_mm_embeddings enable_mm_embeds interleave_mm_strings language_model_only
            limit_per_prompt mm_device_do_normalize mm_encoder_attn_backend
            mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_only
            mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb
            mm_processor_cache_type mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb
            mm_tensor_ipc skip_mm_profiling
        """,
    ),
    "AttentionConfig": Lists(
        shapes="indexer_kv_dtype indexer_logits_dtype use_fp4_indexer_cache use_non_causal",
        # The ranks describe the pages that their back ends keep.
        covered="backend backend_per_kind",
        harmless="""
            disable_flashinfer_q_quantization flash_attn_max_num_splits_for_cuda_graph
            flash_attn_version flex_attn_block_m flex_attn_block_n flex_attn_kv_block_size
            flex_attn_q_block_size hisparse_config indexer_decode_cp indexer_sparse_logits
            indexer_tp_shard_min_rows minimax_m3_indexer_cp minimax_m3_msa_decode_backend
            mla_prefill_backend sparse_mla_force_mqa sparse_mla_prefill_workspace_factor
            sparse_mla_shard_q sparse_mla_shard_q_min_tokens sparse_mla_shard_q_mode
            tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph trtllm_ragged_backend
            use_prefill_decode_attention use_prefill_query_quantization use_trtllm_attention
        """,
    ),
    "SpeculativeConfig": Lists(
        shapes="disable_eagle_block_drop kv_cache_dtype speculator_options",
        # The name has the draft model that these lead to.
        covered="""
            code_revision custom_method draft_load_config draft_model_config draft_parallel_config
            max_model_len method model quantization revision subfolder target_model_config
            target_parallel_config
        """,
        harmless="""
            attention_backend disable_lookahead_block_hashes disable_padded_drafter_batch
            draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization
            draft_sample_method draft_tensor_parallel_size dspark_draft_topk
            enable_adaptive_verification enforce_eager fly_entropy_threshold fly_entropy_top_k
            fly_window_size index_share_for_mtp_iteration moe_backend num_speculative_tokens
            num_speculative_tokens_per_batch_size parallel_drafting prefill_context_kv_only
            prompt_lookup_max prompt_lookup_min rejection_sample_method
            resolved_draft_num_redundant_experts suffix_decoding_corpus_tokens
            suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
            suffix_decoding_max_tree_depth suffix_decoding_min_token_prob
            synthetic_acceptance_length synthetic_acceptance_rates tensor_parallel_size
            use_heterogeneous_vocab use_local_argmax_reduction xpress_topc
        """,
    ),
    "ParallelConfig": Lists(
        # The name has a worker class that is not vLLM's own.
        covered="worker_cls",
        harmless="""
            _all2all_backend_auto_one_sided _allow_auto_resolve_cp_interleave_size
            _api_process_count _api_process_rank _coord_store_port _data_parallel_master_port_list
            _numa_bind_auto all2all_backend assigned_physical_gpu_ids cp_kv_cache_interleave_size
            cpu_distributed_timeout_seconds data_parallel_backend
            data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
            data_parallel_hybrid_lb data_parallel_index data_parallel_master_ip
            data_parallel_master_port data_parallel_rank data_parallel_rank_local
            data_parallel_rpc_port data_parallel_size data_parallel_size_local
            dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
            dcp_kv_cache_interleave_size dcp_q_replicate decode_context_parallel_size
            disable_custom_all_reduce disable_nccl_for_dp_synchronization
            distributed_executor_backend distributed_timeout_seconds dp_sync_interval
            elastic_ep_max_dp_size enable_batch_sharded_sampling enable_dbo enable_elastic_ep
            enable_ep_weight_filter enable_eplb enable_expert_parallel enable_fault_tolerance
            enable_hc_sp enable_shm_tensor_arena eplb_config expert_placement_strategy
            fault_tolerance_config is_moe_model master_addr master_port max_parallel_loading_workers
            mori_ep_v2 nnodes node_rank numa_bind numa_bind_cpus numa_bind_nodes
            pipeline_parallel_size placement_group prefill_context_parallel_size rank
            ray_runtime_env ray_workers_use_nsight sd_worker_cls tensor_parallel_size ubatch_size
            worker_extension_cls world_size
        """,
    ),
    "DeviceConfig": Lists(
        # The ranks describe their pages.
        covered="device device_type",
    ),
    "AuxOutputConfig": Lists(
        harmless="enable_return_routed_experts max_bytes",
    ),
    "CUDAGraphCaptureDefaults": Lists(
        harmless="legacy_max_tokens max_decode_requests max_decode_tokens max_prefill_tokens",
    ),
    "CompilationConfig": Lists(
        harmless="""
            backend cache_dir compilation_time compile_cache_save_format compile_mm_encoder
            compile_ranges_endpoints compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs
            cudagraph_decoder_replay cudagraph_mm_encoder cudagraph_mode cudagraph_num_of_warmups
            cudagraph_specialize_lora custom_ops debug_dump_path
            decode_cudagraph_capture_request_sizes decoder_replay_cudagraph_capture_sizes
            decoder_replay_trim_threshold disabled_custom_ops dynamic_shapes_config
            enabled_custom_ops encoder_compilation_time encoder_cudagraph_max_frames_per_batch
            encoder_cudagraph_max_token_budget encoder_cudagraph_max_vision_items_per_batch
            encoder_cudagraph_token_budgets fast_moe_cold_start inductor_compile_config
            inductor_passes ir_enable_torch_wrap local_cache_dir max_cudagraph_capture_size
            max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
            max_prefill_cudagraph_capture_tokens mode pass_config
            prefill_cudagraph_capture_token_sizes splitting_ops static_all_moe_layers
            static_forward_context traced_files use_breakable_cudagraph use_inductor_graph_partition
        """,
    ),
    "DynamicShapesConfig": Lists(
        harmless="assume_32_bit_indexing evaluate_guards type",
    ),
    "ECEventsConfig": Lists(
        harmless="""
            buffer_steps enable_ec_cache_events endpoint hwm max_queue_size publisher
            replay_endpoint topic
        """,
    ),
    "ECTransferConfig": Lists(
        harmless="""
            ec_buffer_device ec_buffer_size ec_connector ec_connector_extra_config
            ec_connector_module_path ec_ip ec_parallel_size ec_port ec_rank ec_role engine_id
            mm_encoder_output_widths
        """,
    ),
    "EPLBConfig": Lists(
        harmless="""
            communicator draft_num_redundant_experts enable_migration_batching log_balancedness
            log_balancedness_interval num_redundant_experts policy step_interval use_async
            window_size
        """,
    ),
    "EncoderCacheManagerConfig": Lists(
        harmless="encoder_cache_manager_cls manager_config",
    ),
    "EngramConfig": Lists(
        harmless="""
            cpu_offload disk_offload dp_shared_memory embedding_across_dp peer_group_fetch
            peer_group_rdma_inflight peer_group_size peer_group_store peer_group_thp_dir
            peer_group_transport use_thp
        """,
    ),
    "FaultToleranceConfig": Lists(
        harmless="engine_recovery_timeout_sec request_failure_policy",
    ),
    "HiSparseConfig": Lists(
        harmless="device_buffer_size eager_host_mirror",
    ),
    "IrOpPriorityConfig": Lists(
        harmless="""
            fused_add_rms_norm gelu_and_mul_sparse rms_norm rotary_embedding
            rotary_embedding_query_only
        """,
    ),
    "KVEventsConfig": Lists(
        harmless="""
            buffer_steps enable_kv_cache_events endpoint hwm max_queue_size publisher
            replay_endpoint topic
        """,
    ),
    "KVTransferConfig": Lists(
        harmless="""
            enable_permute_local_kv engine_id kv_buffer_device kv_buffer_size kv_connector
            kv_connector_extra_config kv_connector_module_path kv_ip kv_load_failure_policy
            kv_parallel_size kv_port kv_rank kv_role
        """,
    ),
    "KernelConfig": Lists(
        harmless="""
            b12x_moe_uncompressed_scales enable_bf16x3_router_gemm enable_cutedsl_warmup
            enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune enable_jit_warmup
            enable_rocm_aiter_gemm_warmup enable_rocm_segmented_attn_autotune
            flashinfer_sparse_mla_kernel ir_op_priority linear_backend linear_backend_per_quant
            moe_backend monokernel rdna_hybrid_w4a16_prefill_dequant sparse_indexer_topk_backend
            step5_attention_backend
        """,
    ),
    "LoggingConfig": Lists(
        harmless="configure_logging formatter log_level pylogging_config_file",
    ),
    "MambaConfig": Lists(
        harmless="""
            backend enable_stochastic_rounding prefill_backend ssu_algorithm
            stochastic_rounding_philox_rounds
        """,
    ),
    "ObservabilityConfig": Lists(
        harmless="""
            collect_detailed_traces cudagraph_metrics custom_histogram_buckets
            enable_layerwise_nvtx_tracing enable_logging_iteration_details enable_mfu_metrics
            enable_mm_processor_stats jit_monitor_mode jit_monitor_verbose kv_cache_metrics
            kv_cache_metrics_sample otlp_traces_endpoint per_request_spec_decode_metrics
            show_hidden_metrics_for_version
        """,
    ),
    "OffloadConfig": Lists(
        harmless="offload_backend prefetch uva",
    ),
    "PassConfig": Lists(
        harmless="""
            eliminate_noops enable_qk_norm_rope_fusion enable_sp fi_allreduce_fusion_max_size_mb
            fuse_act_padding fuse_act_quant fuse_allreduce_rms fuse_attn_quant fuse_gemm_comms
            fuse_mla_dual_rms_norm fuse_norm_quant fuse_qk_norm_rope_kvcache fuse_rope_kvcache
            fuse_rope_kvcache_cat_mla rope_kvcache_fusion_max_token_num sp_min_token_num
        """,
    ),
    "PoolerConfig": Lists(
        harmless="""
            dimensions enable_chunked_processing enable_flash_late_interaction logit_mean
            logit_sigma max_embed_len pooling_type returned_token_ids seq_pooling_type step_tag_id
            task tok_pooling_type use_activation
        """,
    ),
    "PrefetchOffloadConfig": Lists(
        harmless="offload_group_size offload_num_in_group offload_params offload_prefetch_step",
    ),
    "ProfilerConfig": Lists(
        harmless="""
            active_iterations capture_torch_profiler delay_iterations detailed_trace_annotation
            ignore_frontend max_iterations profiler proton_backend proton_context proton_data
            proton_graph_attribution proton_hook proton_mode proton_output_format
            proton_profiler_dir torch_profiler_activities torch_profiler_dir
            torch_profiler_dump_cuda_time_total torch_profiler_record_shapes torch_profiler_use_gzip
            torch_profiler_with_flops torch_profiler_with_memory torch_profiler_with_stack
            wait_iterations warmup_iterations
        """,
    ),
    "ReasoningConfig": Lists(
        harmless="""
            _enabled _natural_reasoning_end_token_ids _reasoning_end_token_ids
            _reasoning_start_token_ids reasoning_end_str reasoning_parser reasoning_start_str
        """,
    ),
    "SchedulerConfig": Lists(
        harmless="""
            async_scheduling async_scheduling_depth cache_aware_admission_threshold
            cache_aware_admission_window disable_chunked_mm_input disable_hybrid_kv_cache_manager
            enable_chunked_prefill encoder_cache_size is_multimodal_model
            long_prefill_token_threshold long_prefill_token_threshold_adaptive
            max_async_kv_loads_per_step max_num_active_seqs max_num_batched_tokens
            max_num_encoder_input_tokens max_num_inflight_kv_loads max_num_queued_reqs
            max_num_queued_tokens max_num_scheduled_tokens max_num_seqs policy
            pp_microbatch_min_tokens prefill_schedule_interval runner_type scheduler_cls
            scheduler_reserve_full_isl stream_interval watermark
        """,
    ),
    "StructuredOutputsConfig": Lists(
        harmless="""
            backend disable_additional_properties disable_any_whitespace enable_in_reasoning
            reasoning_parser reasoning_parser_plugin
        """,
    ),
    "UVAOffloadConfig": Lists(
        harmless="cpu_offload_gb cpu_offload_params",
    ),
    "WatchdogConfig": Lists(
        harmless="check_interval dump_dir timeout",
    ),
    "WatermarkConfig": Lists(
        harmless="""
            algorithm allow_target_only_watermarking alpha context_width deduplicate_contexts
            deduplicate_contexts_max_history enforce key key_file prf
        """,
    ),
}

# Without their prefix, VLLM_.
ENVIRONMENT = Lists(
    shapes="""
        B12X_MOE_FP4_FORCE_A16 BATCH_INVARIANT CPU_INT4_W4A8 DEEPEPLL_NVFP4_DISPATCH
        FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE FLOAT32_MATMUL_PRECISION FP8_MOE_REQUANT
        FP8_MOE_REQUANT_ACT HUMMING_INPUT_QUANT_CONFIG HUMMING_ONLINE_QUANT_CONFIG
        HUMMING_USE_F16_ACCUM KIMI_K3_AUX_ATTN_RES_STREAM MARLIN_INPUT_DTYPE
        MOE_ROUTING_SIMULATION_STRATEGY ROCM_FP8_MFMA_PAGE_ATTN ROCM_MUSE_MOE_ONLINE_QUANT
        ROCM_QUICK_REDUCE_QUANTIZATION ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB
        ROCM_SHUFFLE_KV_CACHE_LAYOUT ROCM_USE_AITER_FP4BMM ROCM_USE_AITER_FP8BMM
        ROCM_USE_AITER_MOE_A4W4_DSV4 ROCM_USE_AITER_MOE_SITUV2 ROCM_USE_AITER_MOE_SITUV2_A8W4
        TEST_FORCE_FP8_MARLIN TEST_FORCE_LOAD_FORMAT USE_DEEP_GEMM_E8M0 VIDEO_LOADER_BACKEND
        XPU_INC_WNA16_BACKEND XPU_SUPPORT_FP8_QUERY
    """,
    # These decide which files are hashed, or show in the ranks' descriptions of their pages.
    covered="MLA_DISABLE MODEL_REDIRECT_PATH SSM_CONV_STATE_LAYOUT USE_MODELSCOPE",
    harmless="""
        ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE
        ALLOW_INSECURE_SERIALIZATION ALLOW_LONG_MAX_MODEL_LEN ALLOW_RUNTIME_LORA_UPDATING
        ALLREDUCE_USE_FLASHINFER ALLREDUCE_USE_FLASHINFER_PCIE_IPC ALLREDUCE_USE_SYMM_MEM API_KEY
        ASSETS_CACHE ASSETS_CACHE_MODEL_CLEAN AUDIO_FETCH_TIMEOUT BEAM_ALWAYS_CONSTRAIN_OUTPUT
        BLOCKSCALE_FP8_GEMM_FLASHINFER BUILD_COMMIT BUILD_PIPELINE BUILD_URL CACHE_ROOT
        CHAT_TEMPLATE_FUEL CHAT_TEMPLATE_RENDER_TIMEOUT CMAKE_BUILD_TYPE
        COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD COMPILE_CACHE_SAVE_FORMAT COMPILE_ON_ONE_RANK
        COMPUTE_NANS_IN_LOGITS CONFIDENTIAL_COMPUTE CONFIGURE_LOGGING CONFIG_ROOT CPU_ATTN_SPLIT_KV
        CPU_CI_ENV CPU_KVCACHE_SPACE CPU_NUM_OF_RESERVED_CPU CPU_OMP_THREADS_BIND CUDART_SO_PATH
        CUDA_COMPATIBILITY_PATH CUDA_HOME CUDA_VISIBLE_DEVICES CUSTOM_SCOPES_FOR_PROFILING
        DBO_COMM_SMS DCP_Q_REPLICATE DEBUG_DUMP_PATH DEBUG_LOG_API_SERVER_RESPONSE DEBUG_MFU_METRICS
        DEBUG_WORKSPACE DEEPEP_BUFFER_SIZE_MB DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE
        DEEPEP_LOW_LATENCY_USE_MNNVL DEEPEP_V2_ALLOW_HYBRID_MODE DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION
        DEEPEP_V2_PREFER_OVERLAP DEEP_GEMM_WARMUP DISABLED_KERNELS DISABLE_COMPILE_CACHE
        DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION DISABLE_LOG_LOGO DISABLE_PYNCCL
        DISABLE_REQUEST_ID_RANDOMIZATION DISABLE_SHARED_EXPERTS_STREAM DISTRIBUTED_USE_SPLIT_GROUP
        DOCKER_BUILD_CONTEXT DO_NOT_TRACK DP_MASTER_IP DP_MASTER_PORT DP_RANK DP_RANK_LOCAL DP_SIZE
        EC_SIDE_CHANNEL_HOST EC_SIDE_CHANNEL_PORT ELASTIC_EP_DRAIN_REQUESTS
        ELASTIC_EP_SCALE_UP_LAUNCH ENABLE_COHERE_API ENABLE_CUDAGRAPH_GC ENABLE_CUDA_COMPATIBILITY
        ENABLE_FLA_PACKED_RECURRENT_DECODE ENABLE_GEMM_RS ENABLE_HPC_OPS
        ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING ENABLE_INDUCTOR_MAX_AUTOTUNE ENABLE_PREGRAD_PASSES
        ENABLE_RESPONSES_API_STORE ENABLE_STARTUP_PLAN ENABLE_V1_MULTIPROCESSING
        ENFORCE_STRICT_TOOL_CALLING ENGINE_ITERATION_TIMEOUT_S ENGINE_READY_TIMEOUT_S
        EXECUTE_MODEL_TIMEOUT_SECONDS FASTSAFETENSORS_QUEUE_SIZE FLASHINFER_ALLREDUCE_BACKEND
        FLASHINFER_AUTOTUNE_CACHE_DIR FLASHINFER_AUTOTUNE_SKIP_OPS
        FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS
        FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP FLASHINFER_WORKSPACE_BUFFER_SIZE
        FORCE_AOT_LOAD FORCE_COLOR GC_DEBUG GDN_DECODE_KERNEL GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS
        GPT_OSS_SYSTEM_TOOL_MCP_LABELS GPU_NIC_PCIE_MAPPING GPU_SYNC_CHECK HAS_FLASHINFER_CUBIN
        HOST_IP HTTP_MAX_REQUEST_BODY_SIZE HTTP_TIMEOUT_KEEP_ALIVE HUMMING_MOE_GEMM_TYPE
        IMAGE_FETCH_TIMEOUT IMAGE_TAG KEEP_ALIVE_ON_ENGINE_DEATH KIMI_K3_GEMM_AR KIMI_K3_GEMM_RS
        KIMI_K3_SHARD_SP_SHARED_EXPERT KV_CACHE_LAYOUT KV_EVENTS_USE_INT_BLOCK_HASHES
        KV_OFFLOAD_MAX_BATCH_DESCRIPTORS LD_LIBRARY_PATH LOCAL_RANK LOGGING_COLOR
        LOGGING_CONFIG_PATH LOGGING_LEVEL LOGGING_PREFIX LOGGING_STREAM LOG_BATCHSIZE_INTERVAL
        LOG_MODEL_INSPECTION LOG_STATS_INTERVAL LOOPBACK_IP LORA_DISABLE_PDL LORA_ENABLE_DUAL_STREAM
        LORA_RESOLVER_CACHE_DIR LORA_RESOLVER_HF_REPO_LIST MAIN_CUDA_VERSION MARLIN_USE_ATOMIC_ADD
        MAX_AUDIO_CLIP_FILESIZE_MB MAX_AUDIO_DECODE_BYTES MAX_AUDIO_DECODE_DURATION_S
        MAX_AUDIO_PREPROCESS_WORKERS MAX_BAD_WORDS_TOTAL_TOKENS MAX_COMPLETION_PROMPTS
        MAX_EMBED_DECODE_BYTES MAX_IMAGE_PIXELS MAX_JOBS MAX_MEDIA_DOWNLOAD_SIZE_MB
        MAX_MEDIA_PREPROCESSING_BYTES MAX_MEDIA_REQUEST_DECODE_BYTES
        MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB MAX_NUM_BAD_WORDS MAX_N_SEQUENCES MAX_STOP_STRINGS
        MAX_STOP_TOKEN_IDS MAX_TOKENIZE_TOKENS MAX_TOKENS_PER_EXPERT_FP4_MOE MEDIA_CACHE
        MEDIA_CACHE_MAX_SIZE_MB MEDIA_CACHE_TTL_HOURS MEDIA_CONNECTOR MEDIA_FETCH_MAX_RETRIES
        MEDIA_LOADING_THREAD_COUNT MEDIA_URL_ALLOW_REDIRECTS MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
        MM_HASHER_ALGORITHM MOE_LOCALIZE_BACKFILL MOE_SKIP_PADDING MOE_USE_DEEP_GEMM
        MOONCAKE_ABORT_REQUEST_TIMEOUT MOONCAKE_BOOTSTRAP_PORT MOONCAKE_CONNECTOR_TIMEOUT
        MOONCAKE_DISK_STAGING_USABLE_RATIO MOONCAKE_LOAD_RECV_THREADS MOONCAKE_PREFERRED_SEGMENT
        MOONCAKE_REQUESTER_LOCAL_HOSTNAME MOONCAKE_STORE_SELECTIVE_LEASE MOONCAKE_STORE_TIER_LOG
        MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD MORI_EP_V2 MQ_MAX_CHUNK_BYTES_MB
        MSGPACK_ZERO_COPY_THRESHOLD MULTI_STREAM_GEMM_TOKEN_THRESHOLD
        MXFP4_EMULATION_DEQUANT_AT_LOAD MXFP8_EMULATION_DEQUANT_AT_LOAD NCCL_INCLUDE_PATH
        NCCL_SO_PATH NIC_SELECTION_VARS NIXL_EP_MAX_NUM_RANKS NIXL_SIDE_CHANNEL_HOST
        NIXL_SIDE_CHANNEL_PORT NO_COLOR NO_USAGE_STATS NVCC_THREADS NVTX_SCOPES_FOR_PROFILING
        OBJECT_STORAGE_SHM_BUFFER_NAME P2P_HANDSHAKE_TIMEOUT_S P2P_IDLE_TIMEOUT_S P2P_MAX_PEERS
        P2P_SIDE_CHANNEL_HOST P2P_SIDE_CHANNEL_PORT P2P_TRANSFER_STALL_TIMEOUT_S PATTERN_MATCH_DEBUG
        PLUGINS PORT PP_LAYER_PARTITION PP_TRANSPORT PREFIX_CACHE_RETENTION_INTERVAL
        PROCESS_NAME_PREFIX RAISE_ON_LOGIT_NANS RANDOMIZE_DP_DUMMY_INPUTS RAY_BUNDLE_INDICES
        RAY_DP_PACK_STRATEGY RAY_DP_PLACEMENT_NODE_IPS RAY_EXTRA_ENV_VARS_TO_COPY
        RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY RAY_PER_WORKER_GPUS REGEX_COMPILATION_TIMEOUT_S
        RELOAD_MODE REPLICATE_EMBED REQUEST_BODY_LOG_LEVEL RESIDUAL_SP_MIN_TOKENS
        RINGBUFFER_WARNING_INTERVAL ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS
        ROCM_AITER_MLA_ASM_PADDING ROCM_AITER_MOE_DISPATCH_POLICY ROCM_ENGRAM_HIP_VMM
        ROCM_FP8_PADDING ROCM_MOE_PADDING ROCM_MUSE_MOE_REDUCE_DTYPE ROCM_MUSE_SP_MIN_TOKENS
        ROCM_PARALLEL_INDEX_TOPK ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16
        ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB
        ROCM_SLEEP_MEM_CHUNK_SIZE ROCM_USE_AITER ROCM_USE_AITER_CUSTOM_AR
        ROCM_USE_AITER_FLYDSL_SPARSE_MLA ROCM_USE_AITER_FP4_ASM_GEMM
        ROCM_USE_AITER_FUSION_SHARED_EXPERTS ROCM_USE_AITER_LINEAR ROCM_USE_AITER_LINEAR_HIPBMM
        ROCM_USE_AITER_MHA ROCM_USE_AITER_MLA ROCM_USE_AITER_MOE ROCM_USE_AITER_RMSNORM
        ROCM_USE_AITER_TRITON_GEMM ROCM_USE_AITER_TRITON_ROPE ROCM_USE_AITER_TRITON_SPARSE_MLA
        ROCM_USE_AITER_UNIFIED_ATTENTION ROCM_USE_SKINNY_GEMM RPC_BASE_PATH RUST_FRONTEND_PATH
        S3_ACCESS_KEY_ID S3_ENDPOINT_URL S3_SECRET_ACCESS_KEY SERVER_DEV_MODE
        SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD SKINNY_GEMM_MAX_WEIGHT_BYTES
        SKIP_MODEL_NAME_VALIDATION SKIP_P2P_CHECK SKIP_PRECOMPILED_VERSION_SUFFIX
        SKIP_VERSION_SUFFIX SPARSE_INDEXER_MAX_DECODE_LOGITS_MB SPARSE_INDEXER_MAX_LOGITS_MB
        STEP5_SHARD_SP_SHARED_EXPERT STRICT_QUANT_SCHEME SYSTEM_START_DATE TARGET_DEVICE
        TOOL_JSON_ERROR_AUTOMATIC_RETRY TOOL_PARSE_REGEX_TIMEOUT_SECONDS TPU_USING_PATHWAYS
        TRACE_FUNCTION TRITON_ATTN_USE_TD TRITON_FORCE_FIRST_CONFIG TRITON_JIT_WARMUP_NUM_THREADS
        TRITON_USE_TD TUNED_CONFIG_FOLDER USAGE_SOURCE USAGE_STATS_SERVER USE_AOT_COMPILE
        USE_BREAKABLE_CUDAGRAPH USE_BYTECODE_HOOK USE_DEEP_GEMM USE_DEEP_GEMM_TMA_ALIGNED_SCALES
        USE_DIRECT_DCP_A2A USE_DIRECT_DCP_KV_GATHER USE_DIRECT_DCP_Q_GATHER
        USE_EXPERIMENTAL_PARSER_CONTEXT USE_FASTOKENS USE_FLASHINFER_MOE_INT4 USE_FLASHINFER_SAMPLER
        USE_FUSED_MOE_GROUPED_TOPK USE_FUSED_MQA_TOPK USE_HW_AGNOSTIC USE_LAYERNAME
        USE_LOCALITY_DOMAINS USE_MEGA_AOT_ARTIFACT USE_NCCL_SYMM_MEM USE_OINK_OPS USE_PRECOMPILED
        USE_PRECOMPILED_RUST USE_RAY_COMPILED_DAG_CHANNEL_TYPE USE_RAY_COMPILED_DAG_OVERLAP_COMM
        USE_RAY_V2_EXECUTOR_BACKEND USE_RAY_WRAPPED_PP_COMM USE_RUST_BENCH USE_RUST_FRONTEND
        USE_SIMPLE_KV_OFFLOAD USE_SPINLOOP_EXT USE_STANDALONE_COMPILE USE_TRITON_AWQ
        USE_V2_MODEL_RUNNER V1_OUTPUT_PROC_CHUNK_SIZE V1_USE_OUTLINES_CACHE VERBOSE
        VIDEO_FETCH_TIMEOUT WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY WEIGHT_OFFLOADING_DISABLE_UVA
        WORKER_MULTIPROC_METHOD WORKER_SHUTDOWN_TIMEOUT_SECONDS WSL2_ENABLE_PIN_MEMORY
        XGRAMMAR_CACHE_MB XLA_CACHE_PATH XLA_CHECK_RECOMPILATION XLA_USE_SPMD XPU_ENABLE_XPU_GRAPH
        XPU_FORCE_N_CONTIG_WEIGHT XPU_PP_MICROBATCH XPU_USE_SAMPLER_KERNEL ZENTORCH_WEIGHT_PREPACK
    """,
)
