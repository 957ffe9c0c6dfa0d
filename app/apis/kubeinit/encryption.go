package kubeinit

// EncryptionFlag is the API server's flag that names its keys for encryption at rest.
const EncryptionFlag = "encryption-provider-config"

// EncryptionKeyPath returns the path of the key file that `init --encrypt-secrets` creates.
func (c *ClusterRuntimeConfig) EncryptionKeyPath() string {
	return c.CertPath("kubeinit-encryption.yaml")
}

// EncryptsSecrets reports whether the API server uses the file at EncryptionKeyPath.
func (c *ClusterRuntimeConfig) EncryptsSecrets() bool {
	file, _ := ArgValue(c.Cluster.APIServer.ExtraArgs, EncryptionFlag)
	return file == c.EncryptionKeyPath()
}

// EncryptSecrets makes the API server use the file at EncryptionKeyPath, unless the configuration names another file.
func (c *ClusterRuntimeConfig) EncryptSecrets() {
	c.addAPIServerArg(EncryptionFlag, c.EncryptionKeyPath())
}
