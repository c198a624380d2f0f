# Both packages run this before they are removed, and stay if it fails.
# Without the unit, whatever runs on the node is not the package's.
if [ -z "${DPKG_ROOT-}" ] && [ -e /etc/systemd/system/nri-cpuset.service ]; then
    /opt/nri-cpuset/bin/nri-cpuset uninstall || {
        echo "nri-cpuset: the package stays until \`nri-cpuset uninstall\` succeeds." >&2
        exit 1
    }
fi
