"""The 74 parcels of the Destrieux atlas (FreeSurfer's aparc.a2009s), by lobe.

A parcel that the Desikan-Killiany atlas also names is in the same lobe as there.
"""

DESTRIEUX_PARCELS_BY_LOBE = {
    "Frontal Lobe": "G&S_frontomargin G&S_subcentral G&S_transv_frontopol G_front_inf-Opercular "
    "G_front_inf-Orbital G_front_inf-Triangul G_front_middle G_front_sup G_orbital G_precentral G_rectus "
    "Lat_Fis-ant-Horizont Lat_Fis-ant-Vertical S_central S_front_inf S_front_middle S_front_sup "
    "S_orbital_lateral S_orbital_med-olfact S_orbital-H_Shaped S_precentral-inf-part S_precentral-sup-part "
    "S_suborbital",
    "Temporal Lobe": "G_oc-temp_lat-fusifor G_temp_sup-G_T_transv G_temp_sup-Lateral G_temp_sup-Plan_polar "
    "G_temp_sup-Plan_tempo G_temporal_inf G_temporal_middle Lat_Fis-post Pole_temporal S_collat_transv_ant "
    "S_oc-temp_lat S_temporal_inf S_temporal_sup S_temporal_transverse",
    "Occipital Lobe": "G&S_occipital_inf G_cuneus G_occipital_middle G_occipital_sup G_oc-temp_med-Lingual "
    "Pole_occipital S_calcarine S_collat_transv_post S_oc_middle&Lunatus S_oc_sup&transversal "
    "S_occipital_ant S_oc-temp_med&Lingual",
    "Parietal Lobe": "G&S_paracentral G_pariet_inf-Angular G_pariet_inf-Supramar G_parietal_sup "
    "G_postcentral G_precuneus S_interm_prim-Jensen S_intrapariet&P_trans S_parieto_occipital S_postcentral "
    "S_subparietal",
    "Limbic Cortex": "G&S_cingul-Ant G&S_cingul-Mid-Ant G&S_cingul-Mid-Post G_cingul-Post-dorsal "
    "G_cingul-Post-ventral G_Ins_lg&S_cent_ins G_insular_short G_oc-temp_med-Parahip G_subcallosal "
    "S_cingul-Marginalis S_circular_insula_ant S_circular_insula_inf S_circular_insula_sup S_pericallosal",
}
